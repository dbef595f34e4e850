"""The HTTP server, which runs in the front process.

A chat request passes through these modules, in this order:

1. `server/acceptor.py` accepts the connection, and `server/connection.py` parses its HTTP.
2. `server/middleware.py` checks the origin and the API key, and `routes.py` names the handler.
3. `dialects/openai/chat.py` has that handler. It reads the JSON body (`web/http.py`), and calls
   `answer` in `dialects/openai/answer.py`, which runs the remaining steps.
4. On a thread, `generate/chat_request.py` checks the request, renders the chat template and
   tokenises. The result is a `Prompt`. Client errors are found here, before a stream opens.
5. `generate/generation.py` submits the prompt to the `Engine`. That returns a `RequestState` for
   each of the `n` replies, which this package calls a *choice*. `server/run.py` polls the engine,
   which appends the worker's tokens and their text to the choices, and wakes the generation.
6. `generate/reader.py` parses each choice's new text into a `ChoiceUpdate`.
7. The dialect's writer turns updates into JSON, and `web/event_stream.py` sends that as events.

The Responses and Messages dialects translate their bodies to a chat request for steps 4 to 6.

Throughout the package, `request` is Starlette's HTTP request, `fields` is its body as a plain dict,
and `body` is the struct that those fields have been checked against.
"""
