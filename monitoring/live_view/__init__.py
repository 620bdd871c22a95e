"""The console: a web page and a JSON API that show the cameras, people, counts and stages."""
