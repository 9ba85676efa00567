apiVersion: v2
name: pairing
description: Runs one job on a flagged node and a healthy one, or on many nodes, and says whether they compute the same bits.
version: 0.1.0
appVersion: 0.1.0
