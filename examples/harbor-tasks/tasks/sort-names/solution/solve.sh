#!/bin/sh
sort -u -o /app/names.txt /app/names.txt
