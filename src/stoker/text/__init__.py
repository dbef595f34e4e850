"""Chat templates, grammars and reply parsers, and the tool and reasoning formats they share."""
