"""What an operator or a plugin can ask of a lane: pause, resume, skip, flush and retire."""
