#!/bin/sh
wc -w </app/note.txt >/app/answer.txt
