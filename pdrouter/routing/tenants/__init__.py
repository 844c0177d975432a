"""What each tenant may use, and has used: its limits, its share and its bill."""
