"""Ways to make rows. Each gives the numbers of the transform's reference, or steps down."""
