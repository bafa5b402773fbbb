"""Git: versions as people write them, candidates, trees and the bisect log."""
