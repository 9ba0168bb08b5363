"""The row operations, written once over a tile that each back end supplies."""
