"""One file for each public function: its options, its reference and its choice of route."""
