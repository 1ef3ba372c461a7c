"""One server for many models.

`catalog` says which are offered, and with which settings. `residency` decides which of them have an engine, by the
sizes that `memory` works out, and `router` starts and stops those engines as the `Models` of the HTTP server.
"""
