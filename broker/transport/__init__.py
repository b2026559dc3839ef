"""Sockets: where a broker is, who may reach it, and the connection to it."""
