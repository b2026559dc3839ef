"""Running one case of a table: its inputs, its call and its verdict."""
