"""The row operations, and the walk over a row that runs any of them on any back end."""
