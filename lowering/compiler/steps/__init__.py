"""What the driver does for each dispatch: it completes the launch, lifts and classifies."""
