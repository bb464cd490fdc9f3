"""The HTTP server of docs/server.md. It needs the `serve` extra.

A body is checked by `fields` and its route's class (`openai_api`, `ollama_api`), turned into token ids by `planning`,
and answered by the `worker`, the one thread that runs the model. `exchange` carries a request through these stages.
`reuse` makes each prompt's context from what the `store` holds, and `replies` parses the answer.
A request starts once its `footprint` fits the account in `memory`. `origins` and `owners` keep clients apart.
"""
