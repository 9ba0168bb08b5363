"""What the plans of all GPU back ends share."""
