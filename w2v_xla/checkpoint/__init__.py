"""What a run saves: its contents, their format, the upgrade of older ones, and the model that saved weights make."""
