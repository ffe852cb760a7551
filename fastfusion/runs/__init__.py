"""What a run keeps, and which clips it trained and tested on."""
