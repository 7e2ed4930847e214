"""What a request means for one model, known from its config: the recipe, bits and estimates."""
