"""Records the experts that each token was routed to, for --enable-return-routed-experts."""
