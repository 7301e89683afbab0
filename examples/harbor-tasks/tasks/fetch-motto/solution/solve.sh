#!/bin/sh
wget -qO /app/motto.txt http://site:8080/motto
