"""What is known of one op: its record, its call and its traits."""
