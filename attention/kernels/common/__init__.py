"""What the programs of both back ends share: their parameters, addressing, scoring and division of work."""
