"""What every layer needs: pytrees, argument checks, status codes and numerical policy."""
