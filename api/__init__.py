"""The HTTP APIs and the web page. They run in the launcher's process, as a plain `Client` of the engine.

Each API is a folder with its routes and its errors, and `routes` lists them. One that generates has a small encoder,
and `generation` runs a request through any of those.
"""
