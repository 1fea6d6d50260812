"""What a run notes about itself: metrics, health, bad files, compilations, time and the best model."""
