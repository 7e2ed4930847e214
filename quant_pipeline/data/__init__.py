"""From a user's text, or the model's own, to the token ids that the other stages read."""
