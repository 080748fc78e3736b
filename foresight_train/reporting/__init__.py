"""Result tables, confidence intervals, charts and HTML pages."""
