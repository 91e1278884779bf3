#!/bin/sh
# Stands in for an MPI's program: prints the line in the file beside the link that it was started through.
read -r line <"$0.answer"
echo "$line"
