"""The supervisor, its workers, and the sockets that they listen on."""
