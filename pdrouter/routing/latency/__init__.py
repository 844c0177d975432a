"""Each worker's learned times. Nothing here decides anything."""
