"""vLLM's own routes, which speak in token ids.

Render, generate and derender split a chat or a completion into three calls, which different servers
may answer. A *job* is what render returns and generate takes: token ids and sampling parameters.
"""
