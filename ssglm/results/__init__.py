"""Result classes, and their assembly from the parties' replies."""
