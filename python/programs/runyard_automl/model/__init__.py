"""What a saved model is made of. This folder is copied into the model, so it imports nothing from outside itself."""
