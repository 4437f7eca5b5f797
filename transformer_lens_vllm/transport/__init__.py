"""How processes talk: typed messages, one client and one server, over a Unix socket, TCP, HTTP or a WebSocket."""
