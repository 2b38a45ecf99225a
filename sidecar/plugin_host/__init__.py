"""The only code that touches pluggy's manager: finds plugins, runs their hooks and contains their faults."""
