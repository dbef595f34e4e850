"""What vision towers share. A tower turns an image tile into embeddings for the language model."""
