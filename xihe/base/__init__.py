"""What every command needs: flags, the console, errors, files, devices and interrupts."""
