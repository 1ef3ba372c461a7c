"""`vsgl`, and those of its commands that find models or start a server. The others only talk to a server."""
