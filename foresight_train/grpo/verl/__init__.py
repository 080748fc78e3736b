"""The verl runner. `config`, `launcher`, `rows` and `network_namespace` import without verl."""
