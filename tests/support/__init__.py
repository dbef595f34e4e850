"""All that test files share. A test file imports from here, and never from another test file.

checkpoints/  Random checkpoints in every layout and format, and transformers as their oracle
faults/       Makes a worker process crash, hang or compute wrongly at a chosen moment
http/         A running server, its clients, a browser, and mocks of other servers
kernels/      Compares a backend's ops with their torch twins, and fakes a GPU
programs/     Scripts that tests run in a process of their own
text/         Conversations, chat templates, tokenizers and replies to parse
worker/       Drives a worker inside the test's own process

The `__init__.py` files import nothing, since a GPU machine lacks the packages of some modules.
"""
