"""The HTTP server of `nearkin serve`: a JSON API (`api`) and web pages (`page`, `start`) for one model."""
