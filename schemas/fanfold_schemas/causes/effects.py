"""Why an effect needs a person, or cannot be resolved as asked."""
