"""The Report, and its formats: the terminal, HTML and JUnit."""
