"""The one door to the dispatcher."""
