"""What the importers share: symbolic sizes, resizing, batch normalisation and specialising."""
