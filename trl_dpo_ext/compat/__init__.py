"""What depends on the private names of other libraries."""
