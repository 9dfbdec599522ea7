"""What a model needs before it is trained or scored."""
