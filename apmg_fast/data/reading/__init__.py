"""Read data sets: benchmarks, folder trees and manifests."""
