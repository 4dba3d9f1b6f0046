"""Types, containers and utilities that every other package uses."""
