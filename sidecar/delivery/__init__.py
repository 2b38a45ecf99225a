"""From a lane to its table: batch, back off, find bad rows. Start reading at worker.py."""
