"""Git: clones and their remotes, lines of commits, trees and their checkouts, and the bisect log."""
