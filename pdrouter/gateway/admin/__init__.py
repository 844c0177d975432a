"""The admin routes and the dashboard."""
