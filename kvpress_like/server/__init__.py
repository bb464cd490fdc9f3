"""The HTTP server of docs/server.md. It needs the `serve` extra.

A body is checked by `fields` and its route's class (`openai_api`, `ollama_api`), made a turn of a `Conversation` by
`planning`, and answered by the `worker`, the one thread that runs the model. `exchange` carries a request through these
stages. `reuse` finds what the `store` holds of a prompt, and `replies` cuts the answer into pieces.
A request starts once its `footprint` fits the account in `memory`. `origins` and `owners` keep clients apart.
"""
